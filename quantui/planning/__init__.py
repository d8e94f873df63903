"""What a job will need, worked out before any weights are downloaded."""

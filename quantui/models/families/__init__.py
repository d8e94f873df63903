"""What tracing cannot know about a family."""

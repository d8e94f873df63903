"""What this machine offers a job: cores, instruction sets, memory, disk and GPUs."""

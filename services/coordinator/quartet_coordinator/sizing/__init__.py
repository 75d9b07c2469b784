"""What a run needs of memory and time, worked out from its models' configs."""

"""What users write: the experiment and the plan."""

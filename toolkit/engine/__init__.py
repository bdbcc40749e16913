"""The one core: requests, the scheduler, the paged cache, the model runner and the step."""

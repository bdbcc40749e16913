"""The one generation loop: requests, the scheduler, the paged cache and the step."""

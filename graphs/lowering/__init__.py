"""torch's own calls, written with our CPU ops so that a launch list can hold them."""

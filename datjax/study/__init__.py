"""Many runs: their plan, their folder, their records and the choice among them."""

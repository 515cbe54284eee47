"""Plain data: what the env did, what the learner stored, what the policy was asked, what was logged."""

"""What the gateway costs with large fleets, prompts, queues and ledgers."""

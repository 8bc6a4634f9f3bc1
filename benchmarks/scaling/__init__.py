"""The advice on replicas, against simulated backends in virtual time."""

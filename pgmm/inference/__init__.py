"""What is done with any integrator."""

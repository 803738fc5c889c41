"""Built-in controllers, neural policies and their input features."""

"""Plot styles, layout and export, shared by the workflows."""

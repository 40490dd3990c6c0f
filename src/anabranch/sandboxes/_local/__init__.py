"""The sandbox on this machine: folders, and commands confined by bubblewrap or Landlock."""

"""The functions that `import posetok` offers."""

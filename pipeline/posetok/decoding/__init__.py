"""`posetok decode`: from files of tokens to files of motion."""

"""Motion that is saved as rows. Each format gives `Table`s, and `rows` makes clips of them."""

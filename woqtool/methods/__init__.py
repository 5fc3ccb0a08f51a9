"""Methods that choose codes with the help of text, and what they share."""

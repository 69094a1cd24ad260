"""What the general rules of miniature.py get wrong, by model type. `...` leaves a field for the config to derive."""

# Under this key are the arguments of the full-size config, which is then shrunk.
DEFAULT = "default"

ODDITIES = {}

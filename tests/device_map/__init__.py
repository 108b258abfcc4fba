"""Split models, each compared with the same model on plain CPU."""

"""Makes a checkpoint whole or absent, and warns of a resume that loses state.

Upstream's own code writes into a staging folder, which is renamed into place once every rank has finished.
"""

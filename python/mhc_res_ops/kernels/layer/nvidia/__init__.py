"""The layer's schedule for NVIDIA, where it is bound by memory. Each pass does all it can while it has the streams.

In the passes that multiply by fn, a program owns a *slice* of the columns of every stream. It keeps that slice of fn on
chip and walks through the tokens, so fn is read once and few tokens still fill the chip. Several *groups* of programs
take the tiles of tokens in turn. Sums over a token's columns leave one *partial* sum for each slice.
"""

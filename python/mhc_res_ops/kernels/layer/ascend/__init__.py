"""The layer's schedule for Ascend.

Its vector cores are scarce and wait between dependent instructions, while its cube cores are nearly idle. So every sum
over columns or tokens that can be is a matrix product on the cube, and the vector cores take one token at a time, in
long tiles with the token's weights as scalars. No launch count depends on the number of tokens.
"""

"""How each chip reads and writes at the places that the routing table names.

slot_numbers(TILE)              The number of each slot as float32, for comparisons.
look_up(tables, rows, ...)      Each token's id, whether the table has it (1.0 or 0.0), and the entries of its row.
pick(logits, ids, ...)          logits[token, ids[token, slot]], where `logits` points at each token's row.
fill_rows(out, ids, values, ...)    The reverse: rows of zeros, with the values of the first K slots added at their ids.
"""

from ..runtime import ASCEND

if ASCEND:
    from .ascend import fill_rows, look_up, pick, slot_numbers
else:
    from .nvidia import fill_rows, look_up, pick, slot_numbers

__all__ = ["fill_rows", "look_up", "pick", "slot_numbers"]

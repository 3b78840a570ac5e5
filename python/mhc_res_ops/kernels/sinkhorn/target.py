"""How each chip moves Sinkhorn's panels.

block_group(rows, columns)          How many of the smallest matrices a block takes.
panel_layout(rows, columns)         The Layout of larger ones.
read_panel, write_panel             Between the matrices in memory and a panel.
read_scratch, write_scratch         Between a program's own memory, in any order, and a panel.
save_line, restore_line             The same for one value per column. It may come back repeated in every row.
without_unused(panel, VALUE, ...)   VALUE in rows and columns that are padding for every matrix, where that saves work.
"""

from ..runtime import ASCEND

if ASCEND:
    from . import ascend as chip
else:
    from . import nvidia as chip  # type: ignore[no-redef]

block_group, panel_layout, without_unused = chip.block_group, chip.panel_layout, chip.without_unused
read_panel, write_panel = chip.read_panel, chip.write_panel
read_scratch, write_scratch = chip.read_scratch, chip.write_scratch
save_line, restore_line = chip.save_line, chip.restore_line

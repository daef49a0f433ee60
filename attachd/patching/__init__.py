"""Inline patches, the relocation behind them, and the journal that undoes them."""

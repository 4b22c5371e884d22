"""What every source, encoder and export must do, whatever its kind."""

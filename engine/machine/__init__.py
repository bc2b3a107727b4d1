"""What this computer is: its cores, its memory and its instructions."""

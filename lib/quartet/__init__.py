"""What Quartet's services share."""

"""The client of Quartet's services, on which both `quartet.connect` and the commands run."""

"""One method a file: its traceable core, and the `Method` that runs it on a batch."""

"""What a likelihood needs: validated input, and designs in the form that suits their shape."""

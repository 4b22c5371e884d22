"""Tables, folders, tars, images and pipeline files as people really bring them."""

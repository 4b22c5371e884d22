load_from:
  - python_module:
      module_name: embedding_assets.definitions
      location_name: embedding_assets

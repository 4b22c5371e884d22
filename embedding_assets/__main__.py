from embedding_assets.cli import main

main()

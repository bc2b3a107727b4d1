from llmtop.cli import main

main()

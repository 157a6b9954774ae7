from mpsearch.cli import main

main()

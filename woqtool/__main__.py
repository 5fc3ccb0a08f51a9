from woqtool.cli.main import main

main()

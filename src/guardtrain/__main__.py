from guardtrain.cli.main import main

main()

from trainer_compiler.cli import main

main()

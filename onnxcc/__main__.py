from onnxcc.cli.main import main

main()

"""What users write workflows with. Each part imports only those listed after it.

- `layers`: Agent, Selector, Compressor, and `parallel` and `race`.
- `memory`: Memory, and turning a conversation into facts.
- `agent`: the tool loop, and the one function through which a model is asked.
- `workflow`: the base class.
- `tools`: tools, and the one function through which a tool is called.
- `control`: branches, deadlines, steps and questions.
- `naming`, `identity`, `schema`: what things are called and recognised by.
"""

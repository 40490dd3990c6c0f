# `make docs` builds the manual. Its pages load nothing from other hosts, so there is no web font
# and no `repo_url`, for which the theme would ask a code host about the repository.
site_name: Anabranch
strict: true
hooks: [scripts/site_sources.py]
validation:
  omitted_files: warn
  anchors: warn

theme:
  name: material
  font: false
  features: [navigation.sections, content.code.copy, search.highlight]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 3}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            docstring_options: {warnings: false}
            docstring_section_style: list
            extensions: [unpack_typeddict]  # spells out **options
            filters: ["!^_", "!^test_", "^__call__$"]
            inherited_members: true
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_if_no_docstring: true
            show_root_heading: true
            show_signature_annotations: true
            show_source: false

not_in_nav: /source/
nav:
  - Start: [index.md, installing.md, tutorial.md, migrating.md]
  - Write a workflow:
      [sessions.md, agents.md, workflows.md, runs.md, models.md, local-model.md, mcp.md, skills.md,
       context.md, memory.md, testing.md]
  - Build an application: [chat.md, threads.md, middleware.md, service.md, protocols.md]
  - Work on code: [files.md, sandboxes.md, windows.md, searching.md]
  - Measure and tune: [evaluating.md, optimising.md]
  - Operate: [audit.md, viewer.md, cli.md, store.md, cluster.md, tracing.md, performance.md, limits.md]
  - Look up and extend: [api.md, extending.md, architecture.md]

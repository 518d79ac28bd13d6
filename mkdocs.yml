site_name: jaxonehot
site_description: One-hot inputs, sparse gradients, exact products and named vectors for JAX.

nav:
  - Start: index.md
  - Speed up a step: jit.md
  - Sparse gradients and lazy optimizers: gradients.md
  - Inputs and labels: inputs.md
  - Large outputs: large-outputs.md
  - A table's life: lifecycle.md
  - Devices: devices.md
  - Products: products.md
  - Named vectors: named-vectors.md
  - Porting: porting.md
  - How it works: how-it-works.md
  - Performance: performance.md
  - API reference: api.md

# Under --strict, each of these fails the build.
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
    - media: "(prefers-color-scheme: dark)"
      scheme: slate

extra_css: [site.css]

markdown_extensions:
  - admonition
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      toc_depth: 3

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_section_style: list
            docstring_style: google
            extensions: [.ci/site_extension.py]
            filters: ["!^_", "!^tree_(un)?flatten", "^__(call|getitem|matmul)__$"]
            heading_level: 3
            inherited_members: true
            merge_init_into_class: true
            separate_signature: true
            show_attribute_values: false
            show_bases: false
            show_root_heading: true
            show_root_full_path: false
            show_source: false

watch: [jaxonehot]

// Narrows the recipe's choices to what loads where the model will run, from a table that recipe_fields.py makes.
// It runs here because Gradio's server refuses a value that was sent just before it narrowed the choices itself.
({
  choices: (table, runtimeChanged) => (runtime, format, bits, asymmetric) => {
    const update = (changes) => ({ __type__: "update", ...changes });
    const formats = table[runtime];
    // GGUF that llama.cpp or Ollama called for must not stay on, unseen, for another runtime.
    if (!(format in formats) || (runtimeChanged && format === "gguf")) [format] = Object.keys(formats);
    const hasZeros = formats[format].asymmetric.widths.length > 0;
    asymmetric &&= hasZeros;
    const { widths, mixes } = formats[format][asymmetric ? "asymmetric" : "symmetric"];
    return [
      update({ choices: Object.entries(formats).map(([value, { name }]) => [name, value]), value: format }),
      update({
        choices: [["Auto", "auto"], ...widths.map((width) => [String(width), width])],
        value: widths.includes(bits) ? bits : "auto",
      }),
      update({ interactive: hasZeros, value: asymmetric }),
      update(mixes ? { interactive: true } : { interactive: false, value: "" }),
    ];
  },

  // A GGUF type or a target size takes the place of bits.
  sizes: (bitsInfo, targetInfo) => (format, types, target) => {
    const gguf = format === "gguf";
    return [
      { elem_classes: gguf ? [] : ["off"] },
      { interactive: !(target?.trim() || (gguf && types?.length)), info: bitsInfo[+gguf] },
      { info: targetInfo[+gguf] },
    ].map((changes) => ({ __type__: "update", ...changes }));
  },
})

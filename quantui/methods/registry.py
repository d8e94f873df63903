"""Every quantization method, by name. The best comes first, and the wizard falls back on the next that fits."""

from quantui.methods.awq_method import Awq
from quantui.methods.gptq_method import Gptq
from quantui.methods.method import Method
from quantui.methods.rtn_method import Rtn

METHODS: dict[str, Method] = {method.name: method for method in (Gptq(), Awq(), Rtn())}

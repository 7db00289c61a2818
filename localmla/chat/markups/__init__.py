"""How each family of models writes its tool calls."""

from localmla.chat.markups.base import Markup
from localmla.chat.markups.deepseek_r1 import DeepSeekR1
from localmla.chat.markups.deepseek_v31 import DeepSeekV31
from localmla.chat.markups.dsml import Dsml
from localmla.chat.markups.gemma import Gemma
from localmla.chat.markups.glm import Glm
from localmla.chat.markups.granite import Granite
from localmla.chat.markups.harmony import Harmony
from localmla.chat.markups.inkling import Inkling
from localmla.chat.markups.kimi import Kimi
from localmla.chat.markups.minicpm3 import MiniCpm3
from localmla.chat.markups.minimax import MiniMax
from localmla.chat.markups.mistral import Mistral
from localmla.chat.markups.qwen3 import Qwen3
from localmla.chat.markups.qwen3_coder import Qwen3Coder
from localmla.chat.markups.taught import Taught

# Where one's signs include another's, it comes first.
_KNOWN = (
    Harmony,
    Inkling,
    Gemma,
    Dsml,
    DeepSeekR1,
    DeepSeekV31,
    Kimi,
    MiniMax,
    Glm,
    Qwen3Coder,
    MiniCpm3,
    Granite,
    Mistral,
    Qwen3,
)


def choose_markup(template: str) -> Markup:
    """By the template's text: fine-tunes of one architecture differ in their markup."""
    fitting = (kind for kind in _KNOWN if all(sign in template for sign in kind.signs))
    return next(fitting, Taught)(template)

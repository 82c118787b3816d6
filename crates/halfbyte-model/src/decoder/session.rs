//! One sequence, and the cache that it extends.

use super::{Feed, Logits, Model, Slot, Workspace};
use crate::Result;
use halfbyte::{Cpu, kv};

/// One sequence of tokens in a model, with its key-value cache.
///
/// ```
/// # use halfbyte::kv;
/// # use halfbyte_model::Session;
/// # let cpu = halfbyte::Cpu::from_env(None)?;
/// # let source = halfbyte_model::Source::open("tests/fixtures/halfbyte-v1-nvfp4", None, std::sync::Arc::new(|_: &str| ()))?;
/// # let model = halfbyte_model::Model::load(&cpu, &source, &Default::default())?;
/// let mut session = Session::with_cache(&cpu, &model, &kv::Options::new(4, 4))?;
/// assert_eq!(session.feed(&[3, 1, 4])?.len(), model.vocabulary());
/// session.truncate(2);
/// assert_eq!(session.tokens(), [3, 1]);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct Session<'a> {
    pub(crate) cpu: &'a Cpu,
    pub(crate) model: &'a Model,
    pub(crate) slot: Slot,
    pub(crate) workspace: Workspace,
}

impl<'a> Session<'a> {
    /// An empty sequence with a 16-bit cache.
    pub fn new(cpu: &'a Cpu, model: &'a Model) -> Result<Self> {
        Self::with_cache(cpu, model, &kv::Options::new(16, 16))
    }

    /// An empty sequence with a cache of your choice. Each layer's window is the model's.
    pub fn with_cache(cpu: &'a Cpu, model: &'a Model, options: &kv::Options) -> Result<Self> {
        Ok(Self { cpu, model, slot: Slot::new(model, options)?, workspace: Workspace::default() })
    }

    /// Feeds prompts with the products of decoding, which are the same on every processor. Where the
    /// processor has VNNI, that is slower.
    #[doc(hidden)]
    pub fn precise(mut self) -> Self {
        self.workspace.is_precise = true;
        self
    }

    /// The tokens so far.
    pub fn tokens(&self) -> &[u32] {
        self.slot.tokens()
    }

    /// The cache's size beside that of half precision. Both count any recurrent state.
    pub fn kv_memory(&self) -> kv::Memory {
        self.slot.memory()
    }

    /// How many layers keep their keys wider than asked, because they would lose too much.
    pub fn widened_layers(&self) -> usize {
        self.slot.widened_layers()
    }

    /// Forgets every token from position `len` on. If a sliding window has freed what the rest
    /// needs, the next feed computes the rest again. So does a recurrent model, from the nearest
    /// start or end of one of its last feeds of several tokens.
    pub fn truncate(&mut self, len: usize) {
        self.slot.truncate(self.cpu, self.model, len);
    }

    /// Appends `tokens` and returns the logits that follow the last of them.
    pub fn feed(&mut self, tokens: &[u32]) -> Result<&mut [f32]> {
        self.advance(tokens, 1)
    }

    /// Appends `tokens` and returns a row of logits for each.
    pub fn feed_all(&mut self, tokens: &[u32]) -> Result<&mut [f32]> {
        self.advance(tokens, tokens.len())
    }

    /// Computes logits for the last `wanted` tokens.
    fn advance(&mut self, tokens: &[u32], wanted: usize) -> Result<&mut [f32]> {
        let feed = Feed { slot: &mut self.slot, tokens, exact: Logits::All };
        self.workspace.prefill(self.cpu, self.model, feed, wanted)
    }
}

//! Merges a LoRA adapter (Hu et al., 2021), as peft saves it, into tensors as they are read.

mod config;
mod merged;
mod targets;

use super::shard::read_header;
use super::{Tensor, Tensors};
use crate::architecture::Spec;
use crate::settings::Settings;
use crate::{Error, Observer, Result, Source};
use config::Config;
use halfbyte::Cpu;
use serde_json::json;
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use targets::{Names, is_embedding, is_head};

const CONFIG_FILE: &str = "adapter_config.json";
const TENSORS_FILE: &str = "adapter_model.safetensors";
const TIE: &str = "tie_word_embeddings";

impl Source {
    /// The model with the LoRA adapter that peft saved in `folder` merged into its weights.
    ///
    /// Each tensor is merged as it is read. An adapter for another model fails at the first use.
    ///
    /// ```no_run
    /// # use halfbyte_model::Source;
    /// # let notices = std::sync::Arc::new(|notice: &str| eprintln!("{notice}"));
    /// let tuned = Source::open("base-model", None, notices)?.with_adapter("adapter".as_ref())?;
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn with_adapter(mut self, folder: &Path) -> Result<Self> {
        if !self.is_original() || self.gguf().is_some() || self.adapter.is_some() {
            let model = self.name();
            return Err(Error::Input(format!(
                "an adapter must be merged into unquantized weights, but {model} is quantized or \
                 adapted already; start from the original model"
            )));
        }
        let adapter = Adapter::open(folder)?;
        adapter.adjust(&mut self.config)?;
        adapter.remark(self.name(), &*self.observer);
        self.adapter = Some(folder.into());
        Ok(self)
    }
}

pub(super) struct Adapter {
    /// The file of tensors.
    path: PathBuf,
    config: Config,
    /// By the path of the module that peft wrapped.
    updates: BTreeMap<String, Update>,
    /// Whole tensors that were trained, by the names of those that they replace.
    replacements: Tensors,
    /// Tensors are read on any thread, so each merge takes just that one.
    cpu: Arc<Cpu>,
}

/// One module's low-rank update, B·A.
#[derive(Default)]
struct Update {
    a: Option<Tensor>,
    b: Option<Tensor>,
    /// DoRA's length of each row (Liu et al., 2024).
    magnitudes: Option<Tensor>,
    is_embedding: bool,
}

impl Adapter {
    pub(super) fn open(folder: &Path) -> Result<Self> {
        let [config, path] = [CONFIG_FILE, TENSORS_FILE].map(|name| folder.join(name));
        if let Some(absent) = [&config, &path].into_iter().find(|path| !path.is_file()) {
            return Err(Error::Input(format!(
                "{} does not exist; give --adapter a folder that peft's save_pretrained wrote",
                absent.display()
            )));
        }
        let config = Config::read(&Settings::read(&config)?)?;
        let (mut updates, mut replacements) = (BTreeMap::<_, Update>::new(), Tensors::new());
        for (key, tensor) in read_header(&path)? {
            let key = key.strip_prefix("base_model.model.").unwrap_or(&key);
            let Some((module, part)) = key.split_once(".lora_") else {
                replacements.insert(key.replace(".base_layer.", "."), tensor);
                continue;
            };
            let update = updates.entry(module.into()).or_default();
            update.is_embedding = part.starts_with("embedding_");
            match part.trim_start_matches("embedding_").trim_end_matches(".weight") {
                "A" => update.a = Some(tensor),
                "B" => update.b = Some(tensor),
                "magnitude_vector" => update.magnitudes = Some(tensor),
                _ => return Err(unmergeable(&path, format!("`{}`", tensor.name))),
            }
        }
        if updates.is_empty() && replacements.is_empty() {
            return Err(Error::malformed(&path, "it holds no tensors; save the adapter again"));
        }
        Ok(Self { path, config, updates, replacements, cpu: Cpu::from_env(Some(1))?.into() })
    }

    /// Unties the head in a model's config, if the adapter makes it differ from the embeddings.
    fn adjust(&self, config: &mut Settings) -> Result<()> {
        if self.separates_tables()? {
            config.values.insert(TIE.into(), json!(false));
            if let Some(text) = config.values.get_mut("text_config").and_then(|c| c.as_object_mut())
            {
                text.insert(TIE.into(), json!(false));
            }
        }
        Ok(())
    }

    /// Tells of what the merge cannot check, or leaves out.
    fn remark(&self, model: &str, observer: &dyn Observer) {
        let last_part =
            |name: &str| Path::new(name).file_name().map(|part| part.to_ascii_lowercase());
        if let Some(base) = &self.config.base_model
            && last_part(base) != last_part(model)
        {
            observer
                .notice(&format!("the adapter was trained on {base}; check that {model} is that"));
        }
        if self.path.with_file_name("tokenizer_config.json").exists() {
            observer.notice(
                "the output has the model's tokenizer, not the one beside the adapter; \
                 if they differ, give yours to halfbyte.export",
            );
        }
    }

    /// Checks that everything in the adapter has a place in the model, and puts it there.
    pub(super) fn merge(&self, spec: Option<&Spec>, tensors: &mut Tensors) -> Result<()> {
        let separates_tables = self.separates_tables()?;
        if separates_tables {
            targets::store_head(spec, tensors);
        }
        let names = Names::new(tensors);
        for (name, trained) in &self.replacements {
            match names.find(name).and_then(|name| tensors.get_mut(name)) {
                Some(stored) if stored.shape == trained.shape && stored.is_float() => {
                    *stored = merged::replaced(stored, trained)?;
                }
                Some(stored) => return Err(self.misfit(name, &trained.shape, stored)),
                // It is the embedding table once more.
                None if is_head(name) && !separates_tables => {}
                None => return Err(self.stray(name)),
            }
        }
        for (module, update) in &self.updates {
            targets::merge(self, module, update, &names, spec, tensors)?;
        }
        Ok(())
    }

    fn separates_tables(&self) -> Result<bool> {
        let is_table = |module: &String| {
            let name = format!("{module}.weight");
            is_head(&name) || is_embedding(&name)
        };
        if self.updates.keys().any(is_table) {
            return Ok(true);
        }
        let find = |is_wanted: fn(&str) -> bool| {
            self.replacements.iter().find(|(name, _)| is_wanted(name))
        };
        Ok(match (find(is_embedding), find(is_head)) {
            (None, None) => false,
            (Some((_, table)), Some((_, head))) => {
                table.shape != head.shape || !table.has_values_of(head)?
            }
            _ => true,
        })
    }

    fn stray(&self, name: &str) -> Error {
        Error::Input(format!(
            "{} has `{name}`, which the model has no unquantized weights for; {}",
            self.path.display(),
            self.remedy()
        ))
    }

    fn misfit(&self, name: &str, shape: &[usize], stored: &Tensor) -> Error {
        Error::Input(format!(
            "{} makes `{name}` {shape:?}, but the model's is {:?}; {}",
            self.path.display(),
            stored.shape,
            self.remedy()
        ))
    }

    fn remedy(&self) -> String {
        let base = self.config.base_model.as_ref().map(|name| format!(" ({name})"));
        format!("name the model that the adapter was trained on{}", base.unwrap_or_default())
    }
}

fn unmergeable(path: &Path, what: impl std::fmt::Display) -> Error {
    Error::Unsupported(format!("{} has {what}, but {MERGE_WITH_PEFT}", path.display()))
}

const MERGE_WITH_PEFT: &str = "--adapter merges only plain LoRA and DoRA; merge it into the unquantized model with peft, and quantize that";

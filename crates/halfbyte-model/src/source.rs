//! Where a model's files come from.

use crate::files::{CONFIG, SIDE_FILE, adopt_side_file, extension, holds_tensors, stays_inside};
use crate::gguf_file::{GgufFile, write_companions};
use crate::hub::Repository;
use crate::settings::Settings;
use crate::staging::Staging;
use crate::{Error, Observer, Result, quantization_config};
use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};

/// A model's files, on disk or on the Hugging Face hub. Each is downloaded when first needed.
///
/// ```no_run
/// # use halfbyte_model::Source;
/// # use std::sync::Arc;
/// let notices = Arc::new(|notice: &str| eprintln!("{notice}"));
/// let source = Source::open("HuggingFaceTB/SmolLM2-135M-Instruct", None, notices)?;
/// assert!(!source.is_quantized());
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct Source {
    name: String,
    place: Arc<Place>,
    /// The one weights file to read, if the model was named by it.
    pub(crate) weights: Option<PathBuf>,
    pub(crate) config: Settings,
    /// The folder of an adapter to merge.
    pub(crate) adapter: Option<PathBuf>,
    pub(crate) observer: Arc<dyn Observer>,
    /// The files that the observer knows to be missing from the cache.
    uncached: Mutex<BTreeSet<String>>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Precision {
    Fp8,
    Mxfp4,
}

enum Place {
    Folder(PathBuf),
    Hub(Box<Repository>),
    Gguf(Box<Unpacked>),
}

/// A GGUF file, and a temporary folder with the config and the tokenizer that its keys describe.
struct Unpacked {
    file: GgufFile,
    folder: PathBuf,
    _owner: Staging,
}

impl Source {
    /// Finds `model`: a folder, a `.safetensors` file beside its `config.json`, a `.gguf` file, a
    /// hub id, or `ID:FILE.gguf` on the hub.
    ///
    /// `revision` is a branch, tag or commit of a hub model. `observer` hears of everything that is
    /// later done with this source.
    pub fn open(model: &str, revision: Option<&str>, observer: Arc<dyn Observer>) -> Result<Self> {
        let path = Path::new(model);
        let is_gguf = extension(model) == "gguf";
        let (place, weights) = if is_gguf
            && !path.is_dir()
            && (revision.is_none() || !path.exists())
        {
            (Place::Gguf(unpack(model, revision, &*observer)?.into()), None)
        } else if !path.exists() {
            (Place::Hub(Repository::open(model, CONFIG, revision, &*observer)?.into()), None)
        } else if revision.is_some() {
            return Err(Error::Input(format!("{model} is not on the hub, so drop --revision")));
        } else if path.is_dir() {
            (Place::Folder(path.into()), None)
        } else if path.extension().is_some_and(|extension| extension == "safetensors") {
            let folder = path.parent().filter(|folder| *folder != "").unwrap_or(Path::new("."));
            (Place::Folder(folder.into()), Some(path.into()))
        } else {
            return Err(Error::Input(format!(
                "{model} is not a model; name a folder, a .safetensors or .gguf file, or a hub id"
            )));
        };
        let mut source = Self {
            name: model.into(),
            place: place.into(),
            weights,
            config: Settings::default(),
            adapter: None,
            observer,
            uncached: Mutex::default(),
        };
        source.config = Settings::read(&source.require(CONFIG, "is it a transformers model?")?)?;
        if let Some(path) = source.gguf().map(|file| file.keys.path.clone()) {
            source.config.path = path;
        }
        quantization_config::normalize(&mut source.config, &*source.observer);
        if !source.is_quantized()
            && let Some(file) = source.settings(SIDE_FILE)?
        {
            source.config.values.insert("quantization_config".into(), adopt_side_file(&file)?);
        }
        Ok(source)
    }

    /// The name that the model was opened by.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The same source, which tells nobody anything.
    pub(crate) fn silenced(&self) -> Self {
        Self {
            name: self.name.clone(),
            place: self.place.clone(),
            weights: self.weights.clone(),
            config: self.config.clone(),
            adapter: self.adapter.clone(),
            observer: Arc::new(|_: &str| ()),
            uncached: Mutex::default(),
        }
    }

    pub(crate) fn hub_id(&self) -> Option<&str> {
        self.repository().map(|_| self.name())
    }

    pub(crate) fn gguf(&self) -> Option<&GgufFile> {
        match &*self.place {
            Place::Gguf(unpacked) => Some(&unpacked.file),
            Place::Folder(_) | Place::Hub(_) => None,
        }
    }

    /// Whether the stored weights are quantized, by any method.
    pub fn is_quantized(&self) -> bool {
        self.config.raw("quantization_config").is_some()
    }

    /// Whether the model can be quantized: it is unquantized, or was published in FP8 or MXFP4.
    #[doc(hidden)]
    pub fn is_original(&self) -> bool {
        !self.is_quantized() || self.precision().is_some()
    }

    /// Whether the decoder knows the model's family.
    #[doc(hidden)]
    pub fn has_known_family(&self) -> bool {
        crate::architecture::is_known(&self.config)
    }

    /// The narrow type in which an original model was published.
    pub(crate) fn precision(&self) -> Option<Precision> {
        let config = self.config.raw("quantization_config")?;
        match config["quant_method"].as_str()? {
            "fp8" => Some(Precision::Fp8),
            "compressed-tensors" if config["format"] == "float-quantized" => Some(Precision::Fp8),
            "mxfp4" => Some(Precision::Mxfp4),
            _ => None,
        }
    }

    /// The folder that holds the files.
    pub(crate) fn folder(&self) -> &Path {
        match &*self.place {
            Place::Folder(folder) => folder,
            Place::Hub(repository) => repository.snapshot(),
            Place::Gguf(unpacked) => &unpacked.folder,
        }
    }

    /// The names in the folder, except hidden ones.
    pub(crate) fn listing(&self) -> BTreeSet<String> {
        let entries = std::fs::read_dir(self.folder()).into_iter().flatten().flatten();
        let names = entries.map(|entry| entry.file_name().to_string_lossy().into_owned());
        names.filter(|name| !name.starts_with('.')).collect()
    }

    /// The size of each file of a hub model, or why they cannot be listed. A folder has no such list.
    pub(crate) fn hub_listing(&self) -> Option<std::result::Result<BTreeMap<String, u64>, String>> {
        self.repository().map(|repository| repository.list(&*self.observer))
    }

    /// To be called once every shard is at hand. Offline, a hub model then means this commit.
    pub(crate) fn confirm_weights(&self) {
        self.repository().inspect(|repository| repository.adopt(&*self.observer));
    }

    /// The path of one of the model's files, if it has that file. A note tells if that is unknown.
    pub(crate) fn file(&self, name: &str) -> Result<Option<PathBuf>> {
        let path = self.fetch(name)?;
        // Without these the weights would fail to load, and Python's caches rarely know of them.
        let is_telling = name == SIDE_FILE || holds_tensors(name);
        let mut uncached = self.uncached.lock().unwrap_or_else(PoisonError::into_inner);
        if !is_telling && self.is_uncached(name) && uncached.insert(name.into()) {
            self.observer.notice(&format!(
                "going on without {name}, which is not in the cache; go online in case {} has it",
                self.name
            ));
        }
        Ok(path)
    }

    /// [`file`](Self::file), for a caller that reports what is missing.
    pub(crate) fn fetch(&self, name: &str) -> Result<Option<PathBuf>> {
        if !stays_inside(name) {
            return Err(Error::Input(format!(
                "{} refers to {name:?}, which is outside its folder; do not trust this model",
                self.name
            )));
        }
        match &*self.place {
            Place::Folder(_) | Place::Gguf(_) => {
                Ok(Some(self.folder().join(name)).filter(|path| path.exists()))
            }
            Place::Hub(repository) => repository.file(name, &*self.observer),
        }
    }

    pub(crate) fn require(&self, name: &str, remedy: &str) -> Result<PathBuf> {
        self.fetch(name)?.ok_or_else(|| self.lacks(name, remedy))
    }

    pub(crate) fn lacks(&self, name: &str, remedy: &str) -> Error {
        let model = &self.name;
        // Where one file of weights is absent, an index of shards may stand in for it.
        let index = format!("{name}.index.json");
        let candidates = [Some(name), holds_tensors(name).then_some(&*index)];
        Error::Unavailable(match candidates.into_iter().flatten().find(|x| self.is_uncached(x)) {
            Some(name) => {
                format!("{name} of {model} is not in the cache; go online to download it")
            }
            None => format!("{model} has no {name}; {remedy}"),
        })
    }

    /// Whether the hub may have a file that is not in the cache, and cannot be asked.
    pub(crate) fn is_uncached(&self, name: &str) -> bool {
        self.repository().is_some_and(|repository| repository.is_uncached(name))
    }

    fn repository(&self) -> Option<&Repository> {
        match &*self.place {
            Place::Folder(_) | Place::Gguf(_) => None,
            Place::Hub(repository) => Some(repository),
        }
    }

    pub(crate) fn settings(&self, name: &str) -> Result<Option<Settings>> {
        self.file(name)?.map(|path| Settings::read(&path)).transpose()
    }
}

/// Opens a `.gguf` file, or `ID:FILE.gguf` on the hub.
fn unpack(model: &str, revision: Option<&str>, observer: &dyn Observer) -> Result<Unpacked> {
    let absent = |name: &str| {
        Error::Unavailable(format!(
            "{name} does not exist; check the name, and that every part is there"
        ))
    };
    let file = match model
        .split_once(':')
        .filter(|(_, name)| stays_inside(name) && !Path::new(model).exists())
    {
        Some((id, name)) => {
            let repository = Repository::open(id, name, revision, observer)?;
            let find = |name: &str| {
                repository.file(name, observer)?.ok_or_else(|| absent(&format!("{id}:{name}")))
            };
            let file = GgufFile::open(name, find)?;
            repository.adopt(observer);
            file
        }
        None => GgufFile::open(model, |name| {
            Some(PathBuf::from(name)).filter(|path| path.exists()).ok_or_else(|| absent(name))
        })?,
    };
    let temporary = std::env::temp_dir();
    let owner = Staging::inside(&temporary, &temporary)?;
    write_companions(&file, &owner.path(), observer)?;
    Ok(Unpacked { file, folder: owner.path(), _owner: owner })
}

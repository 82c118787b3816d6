use std::fmt::Display;
use std::path::{Path, PathBuf};

/// The result of a fallible operation in this crate.
pub type Result<T> = std::result::Result<T, Error>;

/// Why an operation failed. The message is one line that names the culprit and the remedy.
///
/// ```
/// # use halfbyte_model::{Error, Session};
/// # let cpu = halfbyte::Cpu::from_env(None)?;
/// # let source = halfbyte_model::Source::open("tests/fixtures/halfbyte-v1-nvfp4", None, std::sync::Arc::new(|_: &str| ()))?;
/// # let model = halfbyte_model::Model::load(&cpu, &source, &Default::default())?;
/// let mut session = Session::new(&cpu, &model)?;
/// assert!(matches!(session.feed(&[]), Err(Error::Input(_))));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The system refused to read a file.
    #[error("cannot read {}: {cause}", path.display())]
    Read {
        /// The file.
        path: PathBuf,
        /// What the system said.
        cause: std::io::Error,
    },
    /// The system refused to write a file.
    #[error("cannot write {}: {cause}; check the free space and permissions there", path.display())]
    Write {
        /// The file.
        path: PathBuf,
        /// What the system said.
        cause: std::io::Error,
    },
    /// A model that cannot be found or downloaded.
    #[error("{0}")]
    Unavailable(String),
    /// A file that is damaged or disagrees with the model's other files.
    #[error("{}: {problem}", path.display())]
    Malformed {
        /// The file.
        path: PathBuf,
        /// What is wrong with it.
        problem: String,
    },
    /// A valid model or setting that is not implemented.
    #[error("{0}")]
    Unsupported(String),
    /// An argument that does not suit the model.
    #[error("{0}")]
    Input(String),
    /// The caller asked for the work to end.
    #[doc(hidden)]
    #[error("interrupted")]
    Interrupted,
    /// A failure in the arithmetic core.
    #[error(transparent)]
    Core(#[from] halfbyte::Error),
}

impl Error {
    /// The message, with each option spelled as a keyword argument and not as a flag.
    #[doc(hidden)]
    pub fn with_keywords(&self) -> String {
        as_keywords(&self.to_string())
    }

    pub(crate) fn malformed(path: &Path, problem: impl Display) -> Self {
        Self::Malformed { path: path.into(), problem: problem.to_string() }
    }

    /// A fault that no edit will mend.
    pub(crate) fn damaged(path: &Path, problem: impl Display) -> Self {
        Self::malformed(path, format!("{problem}; download or export the model again"))
    }
}

/// Respells `--block-size` as `block_size`, and so on.
pub(crate) fn as_keywords(message: &str) -> String {
    let respell = |word: &str| match word.strip_prefix("--") {
        Some("override") => "overrides".into(),
        Some(option) => option.replace('-', "_"),
        None => word.to_owned(),
    };
    Vec::from_iter(message.split(' ').map(respell)).join(" ")
}

/// Attaches a path to a system error.
pub(crate) trait IoContext<T> {
    fn reading(self, path: &Path) -> Result<T>;
    fn writing(self, path: &Path) -> Result<T>;
}

impl<T> IoContext<T> for std::io::Result<T> {
    fn reading(self, path: &Path) -> Result<T> {
        self.map_err(|cause| Error::Read { path: path.into(), cause })
    }

    fn writing(self, path: &Path) -> Result<T> {
        self.map_err(|cause| Error::Write { path: path.into(), cause })
    }
}

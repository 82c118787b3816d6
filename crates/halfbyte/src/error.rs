/// The result of a fallible operation in this crate.
pub type Result<T> = std::result::Result<T, Error>;

/// Why an operation refused its input. A refused operation changes nothing.
///
/// ```
/// # use halfbyte::Error;
/// # use halfbyte::format::Matrix;
/// # let cpu = halfbyte::Cpu::from_env(None)?;
/// let error = Matrix::new(&[1.0, f32::NAN][..], 1, 2)?.max_magnitude(&cpu);
/// assert!(matches!(error, Err(Error::NonFinite { row: 0, column: 1 })));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug, Clone, PartialEq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// Sizes that do not fit each other or the format.
    #[error("{0}")]
    Shape(String),
    /// A NaN or an infinity among the values to encode.
    #[error("the value at row {row}, column {column} is NaN or infinite")]
    NonFinite {
        /// The row of the first such value.
        row: usize,
        /// Its column.
        column: usize,
    },
    /// A NaN or an infinity among the keys or values given to a cache.
    #[error(
        "the {name} at position {position} of sequence {sequence}, head {head}, is NaN or \
         infinite; look for an overflow or damaged weights in the layers before it"
    )]
    NonFiniteToken {
        /// `"key"` or `"value"`.
        name: &'static str,
        /// The sequence of the first such token.
        sequence: usize,
        /// Its position.
        position: usize,
        /// The head.
        head: usize,
    },
    /// A scale that the format cannot hold or does not allow.
    #[error("{0}")]
    Scale(String),
    /// An invalid option or environment variable.
    #[error("{0}")]
    Setting(String),
    /// The system refused memory or a thread.
    #[error("{0}")]
    Resource(String),
}

/// Checks that a slice holds `rows` × `columns` values.
pub(crate) fn check_len(name: &str, len: usize, rows: usize, columns: usize) -> Result<()> {
    if rows.checked_mul(columns) == Some(len) {
        return Ok(());
    }
    Err(Error::Shape(format!("{name} has {len} values, but {rows} × {columns} are needed")))
}

/// The number of rows in a slice of whole, non-empty rows.
pub(crate) fn count_rows(name: &str, len: usize, columns: usize) -> Result<usize> {
    if columns > 0 && len.is_multiple_of(columns) {
        return Ok(len / columns);
    }
    Err(Error::Shape(format!("{name} has {len} values, which are not whole rows of {columns}")))
}

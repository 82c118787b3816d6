//! The parts of a name such as `Mixtral-8x7B-Instruct-v0.1`, by GGUF's naming convention
//! (<https://github.com/ggml-org/ggml/blob/master/docs/gguf.md#gguf-naming-convention>).

use crate::export::gguf::container::Declaration;
use fancy_regex::Regex;
use std::sync::LazyLock;

/// The letters for powers of a thousand.
const UNITS: [char; 4] = ['K', 'M', 'B', 'T'];

/// What a word between hyphens says.
#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Version,
    NumberType,
    Size,
    /// Such as `mini`.
    SizeWord,
    Finetune,
    Other,
}

static PATTERNS: LazyLock<[(Kind, Regex); 5]> = LazyLock::new(|| {
    let patterns = [
        (Kind::Version, r"(v|iter)?[0-9]+(\.[0-9]+)*"),
        (Kind::NumberType, r"i?q[0-9](_\w)*|b?fp?(16|32)"),
        (Kind::Size, r"(a|[0-9]+x)?[0-9]+([._][0-9]+)?[kmbt][0-9]?"),
        (Kind::SizeWord, "small|mini|medium|large|x?xl"),
        (Kind::Finetune, "chat|instruct|vision|lora"),
    ];
    patterns.map(|(kind, pattern)| {
        (kind, Regex::new(&format!("(?i)^({pattern})$")).expect("the pattern is valid"))
    })
});

/// A part is empty if the name lacks it.
#[derive(Default)]
pub(super) struct ModelName<'a> {
    pub(super) owner: &'a str,
    /// All that follows the owner.
    pub(super) whole: &'a str,
    pub(super) basename: String,
    pub(super) size_label: String,
    pub(super) finetune: String,
    pub(super) version: String,
}

impl<'a> ModelName<'a> {
    /// The number of `parameters`, if it is not zero, tells a size from a context length.
    pub(super) fn parse(id: &'a str, parameters: usize) -> Self {
        if id.contains(' ') {
            return Self { whole: id, ..Self::default() };
        }
        let (owner, whole) = id.split_once('/').unwrap_or(("", id));
        let owner = if owner.starts_with('.') { "" } else { owner };
        let words = whole.split('-').filter(|word| !word.is_empty()).enumerate();
        let mut words =
            Vec::from_iter(words.map(|(index, word)| classify(word, index, parameters)));
        if words.iter().any(|(kind, _)| *kind == Kind::Size) {
            let size_words = words.iter_mut().filter(|(kind, _)| *kind == Kind::SizeWord);
            size_words.for_each(|(kind, _)| *kind = Kind::Other);
        }

        // The base name is the opening run of plain words and versions, but for versions that end
        // the whole name.
        let is_plain = |(kind, word): &(Kind, String)| {
            *kind == Kind::Other && word.starts_with(char::is_alphabetic)
        };
        let opening = words.iter().take_while(|word| is_plain(word) || word.0 == Kind::Version);
        let mut base_len = opening.count();
        if base_len == words.len() {
            base_len = words.iter().rposition(is_plain).map_or(0, |last| last + 1);
        }
        let (base, rest) = words.split_at(base_len);
        let join = |words: &[(Kind, String)], kinds: &[Kind]| {
            let chosen = words.iter().filter(|(kind, _)| kinds.contains(kind));
            Vec::from_iter(chosen.map(|(_, word)| word.as_str())).join("-")
        };
        let mut name = Self {
            owner,
            whole,
            basename: String::new(),
            size_label: join(rest, &[Kind::Size, Kind::SizeWord]),
            finetune: join(rest, &[Kind::Finetune, Kind::Other]),
            version: join(rest, &[Kind::Version]),
        };
        // A name with no other part may not follow the convention at all.
        if [&name.size_label, &name.finetune, &name.version].iter().any(|part| !part.is_empty()) {
            name.basename = join(base, &[Kind::Other, Kind::Version]);
        }
        name
    }
}

/// The kind of the word at `index`, and its usual spelling.
fn classify(word: &str, index: usize, parameters: usize) -> (Kind, String) {
    let found = PATTERNS.iter().find(|(_, pattern)| pattern.is_match(word).unwrap_or(false));
    match found.map_or(Kind::Other, |(kind, _)| *kind) {
        Kind::Size | Kind::SizeWord | Kind::Finetune if index == 0 => (Kind::Other, word.into()),
        Kind::Size => classify_size(word, parameters),
        kind => (kind, word.into()),
    }
}

fn classify_size(word: &str, parameters: usize) -> (Kind, String) {
    // BLOOM writes 7.1B as 7b1.
    let lettered = word.trim_end_matches(|digit: char| digit.is_ascii_digit());
    let mut number = lettered.replace('_', ".");
    let unit = number.pop().unwrap_or_default().to_ascii_uppercase();
    if lettered.len() < word.len() {
        number = format!("{number}.{}", &word[lettered.len()..]);
    }
    let power = UNITS.iter().position(|&known| known == unit).map_or(0, |index| index + 1);
    let stated = number.parse::<f64>().ok().map(|number| number * 1e3f64.powi(power as i32));
    let is_far_off = |stated: f64| (stated / parameters as f64 - 1.0).abs() > 7.0 / 8.0;
    match parameters > 0 && stated.is_some_and(is_far_off) {
        true => (Kind::Finetune, format!("{number}{}", unit.to_ascii_lowercase())),
        false => (Kind::Size, format!("{number}{unit}")),
    }
}

/// Words apart, and capitalized unless they have a capital already or are a number or a version.
pub(super) fn title(id: &str) -> String {
    let capitalize = |word: &str| {
        let digits = word.strip_prefix('v').unwrap_or(word);
        let is_version =
            !digits.is_empty() && digits.chars().all(|c| c.is_ascii_digit() || c == '.');
        if is_version || word.starts_with(char::is_numeric) || word.contains(char::is_uppercase) {
            return word.to_owned();
        }
        let runs = word.split_inclusive(|c: char| !c.is_alphabetic());
        String::from_iter(runs.flat_map(|run| {
            let mut letters = run.chars();
            letters.next().into_iter().flat_map(char::to_uppercase).chain(letters)
        }))
    };
    Vec::from_iter(id.replace('-', " ").split_whitespace().map(capitalize)).join(" ")
}

/// The number of weights, such as `135M`. A mixture has its experts and its size with one, `8x7.2B`.
pub(super) fn size_label(tensors: &[Declaration]) -> String {
    let (mut weights, mut experts) = (0, None);
    for Declaration { name, shape, .. } in tensors {
        let is_stack = name.contains("_exps.") && shape.len() == 3;
        experts = experts.or(is_stack.then(|| shape[0]));
        weights += shape[usize::from(is_stack)..].iter().product::<usize>();
    }
    let power = (weights.max(2) - 1).ilog(1000).clamp(1, UNITS.len() as u32);
    let scaled = weights as f64 / 1e3f64.powi(power as i32);
    let decimals = usize::from(scaled < 9.5);
    let prefix = experts.map_or(String::new(), |count| format!("{count}x"));
    format!("{prefix}{scaled:.decimals$}{}", UNITS[power as usize - 1])
}

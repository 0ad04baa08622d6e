# shellcheck shell=bash
# Turns the paths that a container needs into bind mounts, so that each works unchanged inside.
#
# A link that lies in a mounted folder is still a link inside, so what it leads to is mounted there.
# Any other link is unknown inside, so what it leads to is mounted in its place.

# Each mount has a path on the host, a path in the container, and an access of rw or ro.
sources=()
targets=()
accesses=()
# These are the links that were found in the mounted folders.
links=()
link_accesses=()

# mount_path PATH rw|ro [DEPTH]: mounts the path if it exists, and the targets of its links down to
# that depth.
mount_path() {
    local path
    if [[ ! -e $1 ]]; then return; fi
    add_mount "$(readlink -f "$1")" "$(resolve_inside "$1")" "$2"
    while IFS= read -rd '' path; do
        if [[ ! -L $path || ! -e $path ]]; then continue; fi
        links+=("$path")
        if [[ -d $path ]]; then link_accesses+=("$2"); else link_accesses+=(ro); fi
    done < <(find -L "$1" -mindepth 1 -maxdepth "${3:-0}" -print0 2>/dev/null)
}

# add_mount SOURCE TARGET ACCESS: a path that is needed as both rw and ro is writable.
add_mount() {
    local index
    for index in "${!targets[@]}"; do
        if [[ ${targets[index]} == "$2" ]]; then
            if [[ $3 == rw ]]; then accesses[index]=rw; fi
            return
        fi
    done
    sources+=("$1")
    targets+=("$2")
    accesses+=("$3")
}

# Sets `parent` to the index of the innermost mount above TARGET, and fails if there is none.
find_parent() {
    local index longest=0
    parent=
    for index in "${!targets[@]}"; do
        if [[ $1 == "${targets[index]}"/* ]] && ((${#targets[index]} > longest)); then
            parent=$index
            longest=${#targets[index]}
        fi
    done
    [[ -n $parent ]]
}

# Sets `origin` to the host's path that the mounts above TARGET show there, and fails if none does.
find_origin() {
    find_parent "$1" && origin=${sources[parent]}${1#"${targets[parent]}"}
}

# Prints where PATH leads inside the container.
resolve_inside() {
    local rest=$1/ target='' part link parent origin
    while [[ -n $rest ]]; do
        part=${rest%%/*}
        rest=${rest#*/}
        if [[ $part == .. ]]; then
            target=${target%/*}
        elif [[ -z $part || $part == . ]]; then
            continue
        elif find_origin "$target/$part" && [[ -L $origin ]]; then
            link=$(readlink "$origin")
            rest=$link/$rest
            if [[ $link == /* ]]; then target=; fi
        else
            target+=/$part
        fi
    done
    echo "${target:-/}"
}

# A later mount may bring into view a link on the way to an earlier one, which must then move.
move_mounts_past_links() {
    local index target
    for index in "${!targets[@]}"; do
        target=$(resolve_inside "${targets[index]}")
        if [[ $target != "${targets[index]}" ]]; then
            add_mount "${sources[index]}" "$target" "${accesses[index]}"
            unset "sources[index]" "targets[index]" "accesses[index]"
            move_mounts_past_links
            return
        fi
    done
}

# add_mount_option SOURCE TARGET ACCESS
add_mount_option() {
    local options=
    if [[ $1$2 != *:* ]]; then
        if [[ $3 == ro ]]; then options=:ro; fi
        run+=(--volume "$1:$2$options")
    else
        # --volume cannot take a colon. --mount takes a row of CSV.
        if [[ $3 == ro ]]; then options=,readonly; fi
        run+=(--mount "type=bind,\"source=${1//\"/\"\"}\",\"target=${2//\"/\"\"}\"$options")
    fi
}

# Adds the mounts to `run`, except those that a mount above them already provides.
add_mount_options() {
    local index parent origin
    move_mounts_past_links
    for index in "${!links[@]}"; do mount_path "${links[index]}" "${link_accesses[index]}"; done
    move_mounts_past_links
    for index in "${!targets[@]}"; do
        if find_origin "${targets[index]}" && [[ $origin == "${sources[index]}" ]] &&
            [[ ${accesses[parent]} == "${accesses[index]}" ]]; then
            continue
        fi
        add_mount_option "${sources[index]}" "${targets[index]}" "${accesses[index]}"
    done
}

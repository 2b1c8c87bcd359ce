<?xml version="1.0" encoding="UTF-8"?>
<component type="desktop-application">
  <id>org.genscope.genscope</id>
  <name>genscope</name>
  <summary>A debugger for LLM generation</summary>
  <metadata_license>CC0-1.0</metadata_license>
  <project_license>GPL-3.0-or-later</project_license>
  <description>
    <p>
      Most generation bugs live between a language model and the loop around it. genscope runs one forward call at a
      time, shows the cache, the masks, the SSM state and where each tensor lives, and says which step and layer went
      wrong, and why.
    </p>
  </description>
  <launchable type="desktop-id">genscope.desktop</launchable>
  <provides>
    <binary>genscope</binary>
    <binary>genscope-cli</binary>
    <mediatype>application/x-genscope-trace</mediatype>
  </provides>
  <content_rating type="oars-1.1"/>
</component>

<?xml version="1.0" encoding="UTF-8"?>
<mime-info xmlns="http://www.freedesktop.org/standards/shared-mime-info">
  <mime-type type="application/x-genscope-trace">
    <comment>genscope trace</comment>
    <sub-class-of type="application/vnd.sqlite3"/>
    <icon name="genscope"/>
    <glob pattern="*.gstrace"/>
    <magic priority="60">
      <match type="string" offset="0" value="SQLite format 3">
        <match type="string" offset="68" value="GSTR"/>
      </match>
    </magic>
  </mime-type>
</mime-info>
